-- Tables, columns and functions are named like the aliases and built-ins in the statements that apply changes and hash rows.
CREATE FUNCTION public.unnest(int[]) RETURNS SETOF int LANGUAGE sql AS 'SELECT 666';
CREATE FUNCTION ok(int) RETURNS bool LANGUAGE sql IMMUTABLE AS 'SELECT true';
CREATE TABLE t (k0 int PRIMARY KEY, v1 int UNIQUE, s int, t int, unchanged text, place int, c0 int, hash int, tid int, gone int);
CREATE TABLE s (image int, copies int, nth int, place int, wanted int, found int, t int, s int, k0 int, hash int);
CREATE TABLE gone (LIKE t INCLUDING ALL, CHECK (ok(k0)));
CREATE TABLE wanted (LIKE s, CHECK (ok(image)));
ALTER TABLE t ALTER unchanged SET STORAGE EXTERNAL; ALTER TABLE gone ALTER unchanged SET STORAGE EXTERNAL;
INSERT INTO t SELECT g, g, g, g, repeat('u', 3000), g, g, g, g, g FROM generate_series(1, 4) g;
INSERT INTO s SELECT g % 2, 1, 2, 3, 4, 5, 6, 7, 8, 9 FROM generate_series(1, 6) g;
INSERT INTO gone TABLE t; INSERT INTO wanted TABLE s;
