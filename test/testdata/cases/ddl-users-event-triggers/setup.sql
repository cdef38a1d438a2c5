-- The application has event triggers of its own, which write rows and run DDL before Lockstep's have seen the command.
CREATE TABLE ddl_log (identity text);
CREATE TABLE doomed (id int);
CREATE FUNCTION secure() RETURNS event_trigger LANGUAGE plpgsql AS $$
DECLARE name text;
BEGIN
  FOR name IN SELECT object_identity FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'CREATE TABLE' AND schema_name = 'public' LOOP
    EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', name);
    EXECUTE format('ALTER TABLE %s ADD created timestamptz DEFAULT now()', name);
    INSERT INTO public.ddl_log VALUES (name);
  END LOOP;
END $$;
CREATE EVENT TRIGGER ensure_security ON ddl_command_end WHEN TAG IN ('CREATE TABLE') EXECUTE FUNCTION secure();
ALTER EVENT TRIGGER ensure_security ENABLE ALWAYS;
CREATE FUNCTION mourn() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
  IF EXISTS (SELECT FROM pg_event_trigger_dropped_objects() WHERE object_name = 'doomed') THEN COMMENT ON TABLE public.ddl_log IS 'one less'; END IF;
END $$;
CREATE EVENT TRIGGER mourn ON sql_drop WHEN TAG IN ('DROP TABLE') EXECUTE FUNCTION mourn();
