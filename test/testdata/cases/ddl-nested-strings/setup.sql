-- The command's text has to be found among a thousand others, in SQL functions, and in strings that routines run, retry and nest.
CREATE TABLE t (id serial PRIMARY KEY);
CREATE MATERIALIZED VIEW ids AS SELECT id FROM t;
CREATE UNIQUE INDEX ON ids (id);
CREATE SEQUENCE attempts;
CREATE FUNCTION grow() RETURNS void LANGUAGE sql AS $$
  ALTER TABLE public.t ADD a int; SELECT 1; ALTER TABLE public.t ADD b int DEFAULT 2 $$;
CREATE FUNCTION grow(int) RETURNS void LANGUAGE sql AS 'CREATE TABLE public.overloaded (id int)';
CREATE FUNCTION run(statement text) RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN EXECUTE statement; END $$;
