-- Defaults, partition bounds and conversions read the clock or the session once, and a later replay must not read them again.
CREATE TYPE mood AS ENUM ('calm', 'busy');
CREATE DOMAIN stamp AS timestamptz DEFAULT now();
CREATE FUNCTION session_tag() RETURNS text LANGUAGE sql STABLE AS 'SELECT pg_backend_pid()::text';
CREATE TABLE note (id int PRIMARY KEY, written text, seen timestamp);
CREATE TABLE note_old () INHERITS (note);
CREATE TABLE loose (id int PRIMARY KEY, written text);
CREATE TABLE stamped (id int PRIMARY KEY);
CREATE TABLE vacant (id int PRIMARY KEY);
CREATE TABLE event (at timestamptz, v int) PARTITION BY RANGE (at);
CREATE TABLE event_past PARTITION OF event FOR VALUES FROM (MINVALUE) TO ('2001-01-01');
INSERT INTO note VALUES (1, '2020-02-29 10:00', '2020-06-01 12:00'), (2, NULL, NULL);
INSERT INTO note_old VALUES (3, '1999-12-31', '1999-12-31');
INSERT INTO loose VALUES (1, 'now'), (2, '2020-01-01');
INSERT INTO stamped VALUES (1);
INSERT INTO event VALUES ('2000-01-01', 0);
