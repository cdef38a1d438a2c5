CREATE FUNCTION pg_temp.size(text) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT length($1)';
ALTER TABLE coded ALTER v TYPE int USING pg_temp.size(v);
ALTER TABLE refers ADD n int NOT NULL DEFAULT pg_temp.size('ab');
CREATE FUNCTION lasting(int) RETURNS int RETURN 1;
ALTER TABLE refers ALTER n DROP DEFAULT;
DROP FUNCTION lasting, pg_temp.size;
CREATE TEMP TABLE helper (a serial PRIMARY KEY, b int);
CREATE STATISTICS helper_stats ON a, b FROM helper;
CREATE POLICY p ON helper USING (true);
COMMENT ON COLUMN helper.a IS 'temporary';
ALTER TABLE helper DROP a;

ALTER TABLE legacy ADD token uuid DEFAULT gen_random_uuid();

\set ON_ERROR_STOP 0
-- Fails on purpose, and leaves an invalid index with the name that the next would have had.
CREATE UNIQUE INDEX CONCURRENTLY ON tagged (v);
\set ON_ERROR_STOP 1
CREATE INDEX ON tagged (v);
DELETE FROM tagged WHERE ctid = '(0,1)';
SELECT current_setting('server_version_num')::int >= 170000 AS reindex_is_recorded \gset
\if :reindex_is_recorded
  REINDEX INDEX CONCURRENTLY tagged_v_idx;
  ALTER TABLE tagged ADD UNIQUE USING INDEX tagged_v_idx;
\else
  DROP INDEX tagged_v_idx;
\endif
REINDEX INDEX coded_pkey;
REINDEX INDEX pg_am_oid_index;

DROP SCHEMA scrap CASCADE;
CREATE SCHEMA scrap CREATE TABLE t (other text);
INSERT INTO scrap.t VALUES ('anew');
