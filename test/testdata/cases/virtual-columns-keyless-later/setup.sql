-- The first keyless table with a virtual column comes when everything is published, and must not disturb the others.
-- requires: 18
CREATE TABLE bystander (id int PRIMARY KEY, v int);
CREATE TABLE gains (n int);
INSERT INTO bystander VALUES (1, 1);
INSERT INTO gains VALUES (1), (2);
