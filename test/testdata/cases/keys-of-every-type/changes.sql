SELECT format('UPDATE keyed_%1$s SET n = 1, v = %3$L WHERE k::text = %2$L::%4$s::text; UPDATE keyed_%1$s SET k = %3$L WHERE v IS NULL AND n = 0;
  DELETE FROM bag_%1$s WHERE ctid = (SELECT min(ctid) FROM bag_%1$s); UPDATE bag_%1$s SET n = 2, v = %3$L WHERE ctid = (SELECT max(ctid) FROM bag_%1$s)', n, a, c, type) FROM samples \gexec
SELECT format('DELETE FROM keyed_%1$s WHERE n = 1; INSERT INTO keyed_%1$s VALUES (%2$L, %2$L, 5); INSERT INTO bag_%1$s SELECT v, g FROM keyed_%1$s, generate_series(1, 40) g', n, b) FROM samples \gexec
