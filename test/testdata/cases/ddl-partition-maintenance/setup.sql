-- What partition managers and online migrations do, some of it from inside triggers and procedures.
CREATE TABLE metric (id int NOT NULL, day int NOT NULL, v text) PARTITION BY RANGE (day);
CREATE TABLE metric_1 PARTITION OF metric FOR VALUES FROM (0) TO (10);
CREATE TABLE metric_rest PARTITION OF metric DEFAULT;
INSERT INTO metric VALUES (1, 1, 'a'), (2, 15, 'b'), (3, 25, 'c');
CREATE TABLE visit (id int, day int);
CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  EXECUTE format('CREATE TABLE IF NOT EXISTS %I (CHECK (day = %s)) INHERITS (visit)', 'visit_' || NEW.day, NEW.day);
  EXECUTE format('INSERT INTO %I SELECT ($1).*', 'visit_' || NEW.day) USING NEW;
  RETURN NULL;
END $$;
CREATE TRIGGER route BEFORE INSERT ON visit FOR EACH ROW EXECUTE FUNCTION route();
CREATE TABLE tenant (name text PRIMARY KEY);
CREATE FUNCTION provide() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = '' AS $$ BEGIN
  EXECUTE format('CREATE SCHEMA %I; SET LOCAL search_path = %1$I; CREATE TABLE item (id serial PRIMARY KEY); INSERT INTO item DEFAULT VALUES', NEW.name);
  RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER provide AFTER INSERT ON tenant INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION provide();
CREATE PROCEDURE snapshot(upto int) LANGUAGE plpgsql AS $$ BEGIN
  CREATE TABLE metric_copy AS SELECT * FROM metric WHERE day < upto;
  COMMIT;
  EXECUTE 'CREATE TABLE metric_later AS SELECT * FROM metric WHERE day >= $1' USING upto;
END $$;
SET check_function_bodies = off;
CREATE PROCEDURE in_sql() LANGUAGE sql AS 'CREATE TABLE by_sql (a int); ALTER TABLE metric_copy ADD b int';
