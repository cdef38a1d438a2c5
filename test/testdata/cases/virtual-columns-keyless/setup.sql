-- No replica identity can cover a keyless table with a virtual column, yet its updates must work and reach the target.
-- requires: 18
CREATE TABLE bare (n int, twice int GENERATED ALWAYS AS (n * 2) VIRTUAL);
CREATE TABLE keyed (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) VIRTUAL);
INSERT INTO bare VALUES (1), (1), (2);
INSERT INTO keyed VALUES (1), (2);
