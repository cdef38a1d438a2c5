-- Values pass between rows under expression, partial and exclusion indexes and across partitions, while large values stay untouched.
CREATE TABLE login (id int PRIMARY KEY, email text, live bool, during int4range, photo text, boss int REFERENCES login ON UPDATE CASCADE,
 EXCLUDE USING gist (during WITH &&));
CREATE UNIQUE INDEX ON login (lower(email)) WHERE live;
ALTER TABLE login ALTER photo SET STORAGE EXTERNAL;
INSERT INTO login SELECT g, 'User' || g, true, int4range(g * 10, g * 10 + 10), repeat(g::text, 3000), nullif(g - 1, 0) FROM generate_series(1, 6) g;
CREATE TABLE ticket (region int, id int, code int, body text, PRIMARY KEY (region, id), UNIQUE (region, code)) PARTITION BY LIST (region);
CREATE TABLE ticket_1 (body text, junk int, code int, id int NOT NULL, region int NOT NULL);
ALTER TABLE ticket_1 DROP junk, ALTER body SET STORAGE EXTERNAL;
ALTER TABLE ticket ATTACH PARTITION ticket_1 FOR VALUES IN (1);
CREATE TABLE ticket_2 PARTITION OF ticket FOR VALUES IN (2, 3) PARTITION BY LIST (region);
CREATE TABLE ticket_2_rest PARTITION OF ticket_2 DEFAULT;
INSERT INTO ticket SELECT 1, g, g, repeat('t' || g, 2000) FROM generate_series(1, 6) g;
