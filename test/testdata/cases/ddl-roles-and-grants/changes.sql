SELECT current_database() || '_leaver' AS leaver, current_database() || '_heir' AS heir, current_database() || '_mover' AS mover,
  current_database() || '_reader' AS reader, current_database() || '_App' AS app, current_database() || '_last' AS last \gset
CREATE ROLE :reader \; CREATE ROLE :"app" LOGIN IN ROLE :reader \; GRANT SELECT (id, holder), UPDATE (holder) ON account TO :reader, :"app" WITH GRANT OPTION;
REVOKE GRANT OPTION FOR UPDATE (holder) ON account FROM :reader;
GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO GROUP :reader;
REVOKE ALL ON FUNCTION total() FROM PUBLIC;
CREATE SCHEMA AUTHORIZATION :"app" CREATE TABLE own (id int PRIMARY KEY) GRANT SELECT ON own TO :reader;
ALTER DEFAULT PRIVILEGES FOR ROLE :"app" IN SCHEMA :"app" GRANT SELECT, INSERT ON TABLES TO :reader;
SET SESSION AUTHORIZATION :"app";
CREATE TABLE by_default (id int PRIMARY KEY);
INSERT INTO by_default VALUES (1);
SET ROLE :reader;
GRANT SELECT (id) ON public.account TO SESSION_USER;
RESET SESSION AUTHORIZATION;
ALTER TABLE account ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
CREATE POLICY mine ON account FOR UPDATE TO :reader USING (holder = current_user);
ALTER POLICY mine ON account TO :reader, :"app" WITH CHECK (balance >= 0);
ALTER POLICY mine ON account RENAME TO only_mine;
CREATE POLICY passing ON account AS RESTRICTIVE USING (false);
UPDATE account SET balance = balance + 1;
DROP POLICY passing ON account;
COMMENT ON POLICY only_mine ON account IS 'each their own';

-- The usual way to retire a role. On a target that had missed the first line, the second would drop the table.
REASSIGN OWNED BY :leaver TO :heir;
DROP OWNED BY :leaver;
DROP ROLE :leaver;
INSERT INTO account (holder, balance) VALUES ('c', 3);

GRANT :heir TO :"app";
SET ROLE :"app";
ALTER TABLE public.account ADD by_member int;
RESET ROLE;
CREATE ROLE :last;
REASSIGN OWNED BY :mover TO :last;
SET ROLE :last;
ALTER TABLE moved ADD by_new_owner int;
INSERT INTO moved VALUES (1, 1);
RESET ROLE;
REASSIGN OWNED BY :last TO :reader;
