BEGIN;
UPDATE t SET v1 = -v1; UPDATE t SET v1 = 5 + v1, place = 0; DELETE FROM t WHERE k0 = 4;
UPDATE gone SET v1 = -v1; UPDATE gone SET v1 = 5 + v1, place = 0; DELETE FROM gone WHERE k0 = 4;
UPDATE s SET copies = 9 WHERE ctid = (SELECT min(ctid) FROM s); DELETE FROM s WHERE ctid = (SELECT min(ctid) FROM s WHERE image = 0);
UPDATE wanted SET copies = 9 WHERE ctid = (SELECT min(ctid) FROM wanted); DELETE FROM wanted WHERE ctid = (SELECT min(ctid) FROM wanted WHERE image = 0);
COMMIT;
