-- Migrations lean on what the target never has: temporary helpers, invalid indexes, and rows that a check does not cover.
CREATE TABLE coded (id int PRIMARY KEY, v text);
CREATE TABLE legacy (id int PRIMARY KEY);
CREATE TABLE refers (id int REFERENCES legacy);
CREATE TABLE tagged (v text);
INSERT INTO coded VALUES (1, 'one'), (2, 'three');
INSERT INTO legacy VALUES (-1), (2);
INSERT INTO refers VALUES (-1);
INSERT INTO tagged VALUES ('same'), ('same');
ALTER TABLE legacy ADD CONSTRAINT positive CHECK (id > 0) NOT VALID;
COMMENT ON CONSTRAINT positive ON legacy IS 'from now on';
COMMENT ON INDEX coded_pkey IS 'made after the rows';
CREATE SCHEMA scrap CREATE TABLE t (id int);
