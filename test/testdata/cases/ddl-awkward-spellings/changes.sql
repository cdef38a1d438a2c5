ALTER TABLE long_named ADD a_name_that_is_so_long_that_the_server_cuts_it_short_without_asking_anyone float8 DEFAULT random();
ALTER TABLE U&"donn\00e9es" ALTER U&"!006e" UESCAPE '!' TYPE numeric USING n * random();
ALTER TABLE words ALTER type TYPE int USING type::int + "default", ALTER "default" SET DEFAULT 2;
ALTER TABLE words ADD at timestamptz REFERENCES slot ON DELETE SET DEFAULT DEFAULT first_slot();
ALTER TABLE IF EXISTS ONLY (words) ADD COLUMN noted text COMPRESSION default DEFAULT now()::text NOT NULL;
ALTER TABLE sized ADD p pair DEFAULT steady(), ADD c char(9) DEFAULT pg_backend_pid(), ADD b bit(32) DEFAULT pg_backend_pid()::bit(32),
  ADD grid int[] DEFAULT ARRAY[[pg_backend_pid(), 1], [2, 3]], ADD "add" bytea DEFAULT int4send(pg_backend_pid()), ADD f float4 DEFAULT 1.0 / pg_backend_pid(),
  ADD yes bool DEFAULT (now() IS NOT NULL), ADD nothing pair DEFAULT ROW(NULL, nullif(now(), now())::text), ADD m money DEFAULT pg_backend_pid();
SELECT listed();
ALTER TABLE sized ADD U&"\0078" text DEFAULT U&'\0061;' || now();
UPDATE sized SET t = 'y';
CREATE TABLE none AS SELECT FROM sized;
CREATE TABLE index (concurrently_ int, "on" int);
CREATE INDEX index_on ON index ("on");
CREATE INDEX ON ONLY index (concurrently_);
