-- Commands whose text is hard to read, where a misreading gives old rows other values.
CREATE TABLE long_named (id int PRIMARY KEY);
CREATE TABLE "données" (id int PRIMARY KEY, n float8);
CREATE TABLE words (id int PRIMARY KEY, type text, "default" int);
CREATE TABLE slot (at timestamptz PRIMARY KEY);
CREATE TABLE sized (id int PRIMARY KEY, a int[], t text);
CREATE TYPE pair AS (a int, b text);
CREATE FUNCTION steady() RETURNS pair LANGUAGE sql STABLE RETURN ROW(pg_backend_pid(), 'a "b", \c')::pair;
CREATE FUNCTION first_slot() RETURNS timestamptz LANGUAGE sql STABLE RETURN (SELECT min(at) FROM slot);
INSERT INTO long_named VALUES (1); INSERT INTO "données" VALUES (1, 1); INSERT INTO words VALUES (1, '1', 1);
INSERT INTO slot VALUES (now()); INSERT INTO sized VALUES (1, '{1}', 'x');
CREATE FUNCTION listed() RETURNS SETOF int LANGUAGE plpgsql AS $$ DECLARE n int; BEGIN
  EXECUTE 'ALTER TABLE sized ADD into_one int; SELECT 1' INTO n;
  PERFORM run('ALTER TABLE sized ADD performed int');
  n := length(run('ALTER TABLE sized ADD assigned int'));
  RETURN QUERY SELECT length(run('ALTER TABLE sized ADD returned int'));
END $$;
CREATE FUNCTION run(text) RETURNS text LANGUAGE plpgsql AS $$ BEGIN EXECUTE $1; RETURN $1; END $$;
