ALTER TABLE note ADD created timestamptz NOT NULL DEFAULT now();
ALTER TABLE note ADD COLUMN IF NOT EXISTS created timestamptz DEFAULT now(), ADD due timestamptz DEFAULT CURRENT_TIMESTAMP + interval '1 day' CHECK (due IS NOT NULL),
  ADD who text DEFAULT session_tag() COLLATE "C", ADD txn bigint DEFAULT txid_current(), ADD times timestamptz[] DEFAULT ARRAY[now(), NULL],
  ADD doc jsonb DEFAULT jsonb_build_object('at', now()), ADD m mood DEFAULT CASE WHEN now() IS NOT NULL THEN 'busy'::mood END,
  ADD nothing text DEFAULT current_setting('app.unset', true);
SET app.tenant = 'acme';
ALTER TABLE note ADD tenant text NOT NULL DEFAULT current_setting('app.tenant');
ALTER TABLE note ADD frozen timestamptz DEFAULT 'now', ALTER tenant DROP DEFAULT;
ALTER TABLE note ADD once timestamptz DEFAULT now(), ALTER who SET DEFAULT 'nobody';
ALTER TABLE note ALTER once SET DEFAULT 'now';
CREATE TABLE born (id int PRIMARY KEY, at timestamptz DEFAULT 'now');
INSERT INTO born VALUES (1);
ALTER TABLE stamped ADD at stamp;
ALTER TABLE event ADD loaded timestamptz DEFAULT statement_timestamp();
SET timezone = 'Asia/Kolkata';
ALTER TABLE note ALTER written TYPE timestamptz USING written::timestamptz, ALTER seen TYPE timestamptz;
ALTER TABLE loose ALTER written TYPE timestamptz USING written::timestamptz;
ALTER TABLE vacant ADD token uuid DEFAULT gen_random_uuid(), ADD n serial;
INSERT INTO vacant VALUES (1);
CREATE TABLE event_now PARTITION OF event FOR VALUES FROM (now() - interval '1 hour') TO (clock_timestamp() + interval '1 hour');
CREATE TABLE event_next (LIKE event);
ALTER TABLE event ATTACH PARTITION event_next FOR VALUES FROM (now() + interval '2 hours') TO (MAXVALUE);
INSERT INTO event VALUES (now(), 1), (now() + interval '1 day', 2);
UPDATE note SET id = id + 10;
