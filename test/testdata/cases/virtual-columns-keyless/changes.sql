UPDATE bare SET n = 3 WHERE n = 2;
ALTER TABLE bare ADD note text DEFAULT 'n';
DELETE FROM bare WHERE ctid = (SELECT min(ctid) FROM bare WHERE n = 1);
ALTER TABLE keyed DROP CONSTRAINT keyed_pkey;
UPDATE keyed SET id = 1;
