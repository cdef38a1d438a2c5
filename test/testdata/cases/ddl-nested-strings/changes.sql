SELECT grow();
SELECT grow(1);
SELECT run($$ALTER TABLE t ADD c int; SELECT run('ALTER TABLE t ADD d int; ALTER TABLE t ADD e int'); ALTER TABLE t ADD f int;
  REFRESH MATERIALIZED VIEW CONCURRENTLY ids; ALTER TABLE t ADD "g""
PL/pgSQL" text DEFAULT '"
SQL statement "'$$);
DO $$ BEGIN
  LOOP
    BEGIN
      EXECUTE 'ALTER TABLE t ADD h int; SELECT 1 / (nextval(''attempts'') - 1); ALTER TABLE t RENAME h TO i';
      EXIT;
    EXCEPTION WHEN division_by_zero THEN NULL;
    END;
  END LOOP;
  FOR n IN 1..3 LOOP
    EXECUTE 'CREATE TABLE again (n int); INSERT INTO again VALUES (1); DROP TABLE again';
  END LOOP;
END $$;
SELECT string_agg(CASE WHEN n % 100 = 0 THEN format('ALTER TABLE t ADD n%s int DEFAULT %1$s', n)
  WHEN n % 10 = 0 THEN format('COMMENT ON TABLE t IS ''step; %s''', n) ELSE format('INSERT INTO t (a) VALUES (%s)', n) END, '; ' ORDER BY n)
FROM generate_series(1, 1000) n \gexec
BEGIN \; ALTER TABLE t ADD j int \; SAVEPOINT s \; ALTER TABLE t ADD never int \; ROLLBACK TO s \; SELECT 1 AS one INTO single \; REINDEX TABLE t \; ALTER TABLE t ADD k int \; COMMIT;

-- Recording a command leaves the session as it was.
INSERT INTO t DEFAULT VALUES;
CREATE TABLE child (parent int REFERENCES t);
INSERT INTO child VALUES (lastval());
SELECT 1 / (parent = currval('t_id_seq'))::int FROM child;

SET datestyle = 'SQL, DMY'; SET intervalstyle = sql_standard; SET timezone = 'America/St_Johns'; SET array_nulls = off;
SET standard_conforming_strings = off; SET escape_string_warning = off; SET transform_null_equals = on; SET quote_all_identifiers = on;
SET extra_float_digits = -5; SET bytea_output = escape; SET xmloption = document; SET default_transaction_isolation = serializable;
SET check_function_bodies = off; SET statement_timeout = '1min'; SET lock_timeout = '1min'; SET client_encoding = LATIN1;
ALTER TABLE t ADD day date DEFAULT '01/02/2003', ADD quote text DEFAULT 'it\'s; \\' \; ALTER TABLE t ADD gap interval DEFAULT '-1 2:03:04',
  ADD at timestamptz DEFAULT '01/02/2003 04:05', ADD words text[] DEFAULT '{NULL}', ADD third float8 DEFAULT 1 / 3.0, ADD CHECK (NOT id = NULL),
  ADD bytes bytea DEFAULT '\\001';
ALTER TABLE t ALTER day TYPE text, ALTER third TYPE text, ALTER bytes TYPE text, ALTER gap TYPE text;
CREATE FUNCTION early() RETURNS int LANGUAGE sql AS 'SELECT n FROM not_yet';
CREATE TABLE "Odd" AS SELECT day, at FROM t;
UPDATE "Odd" SET day = 'Ã©';
