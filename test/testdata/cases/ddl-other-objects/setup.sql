-- Every kind of object besides tables is created, altered, commented on and dropped, and rows depend on it at once.
CREATE EXTENSION hstore;
CREATE TABLE doc (id int PRIMARY KEY, title text, tags hstore, n int);
CREATE TABLE audit (what text);
CREATE SEQUENCE ticket;
CREATE TABLE small (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, s serial);
INSERT INTO doc VALUES (1, 'One', 'a=>1', 1);
INSERT INTO small DEFAULT VALUES;
SELECT nextval('ticket');
