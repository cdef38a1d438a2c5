-- Roles come, go and hand their objects over, mostly by commands that fire no event trigger.
SELECT current_database() || '_leaver' AS leaver, current_database() || '_heir' AS heir, current_database() || '_mover' AS mover \gset
CREATE ROLE :leaver; CREATE ROLE :heir; CREATE ROLE :mover;
GRANT CREATE ON SCHEMA public TO :leaver, :heir, :mover;
SET ROLE :leaver;
CREATE TABLE account (id serial PRIMARY KEY, holder text, balance int);
CREATE FUNCTION total() RETURNS bigint LANGUAGE sql AS 'SELECT sum(balance) FROM public.account';
CREATE TYPE tier AS ENUM ('plain');
INSERT INTO account (holder, balance) VALUES ('a', 1), ('b', 2);
SET ROLE :mover;
CREATE TABLE moved (id int PRIMARY KEY);
CREATE VIEW moved_view AS TABLE moved;
