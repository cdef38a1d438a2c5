-- Tables, columns, indexes, types and whole schemas trade names, with rows written under each meaning of a name.
CREATE SCHEMA blue; CREATE SCHEMA green;
CREATE TYPE blue.state AS ENUM ('on', 'off');
CREATE TABLE blue.item (id serial PRIMARY KEY, s blue.state);
CREATE TABLE green.item (id serial PRIMARY KEY, label text);
CREATE TABLE orders (id serial PRIMARY KEY, a text, b text);
CREATE TABLE line (id int PRIMARY KEY, order_id int REFERENCES orders ON DELETE CASCADE);
CREATE VIEW recent AS SELECT id, a FROM orders;
INSERT INTO blue.item (s) VALUES ('on'); INSERT INTO green.item (label) VALUES ('g');
INSERT INTO orders (a, b) SELECT 'a' || g, 'b' || g FROM generate_series(1, 5) g;
INSERT INTO line VALUES (1, 1), (2, 2);
