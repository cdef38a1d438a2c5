package main

import "fmt"

// wideWorkloads are shapes of database that the usual ones leave out. They run only when -only names them.
func wideWorkloads(n func(int) int) []workload {
	partitions := fmt.Sprintf(`CREATE TABLE events (id bigint, day int, body text, PRIMARY KEY (day, id)) PARTITION BY LIST (day);
		DO $$ BEGIN FOR i IN 0..%d LOOP EXECUTE format('CREATE TABLE events%%s PARTITION OF events FOR VALUES IN (%%1$s)', i); END LOOP; END $$;
		INSERT INTO events SELECT g, mod(g, %d), md5(g::text) FROM generate_series(1, %d) g;`, n(2000)-1, n(2000), n(200_000))
	columns := fmt.Sprintf(`DO $$ BEGIN
			EXECUTE format('CREATE TABLE survey (id int PRIMARY KEY, %%s)', (SELECT string_agg(format('q%%s int DEFAULT %%1$s', g), ', ') FROM generate_series(1, 299) g));
		END $$;
		INSERT INTO survey SELECT generate_series(1, %d);`, n(100_000))
	blobs := fmt.Sprintf(`CREATE TABLE files (id int PRIMARY KEY, content text); ALTER TABLE files ALTER content SET STORAGE EXTERNAL;
		INSERT INTO files SELECT g, repeat(md5(g::text), 32768) FROM generate_series(1, %d) g;`, n(300))
	return []workload{
		{name: "wide/copy-tables", measure: (*lab).copy, setup: smallTables(n(10_000)), variants: alone, verify: true},
		{name: "wide/copy-partitions", measure: (*lab).copy, setup: partitions, variants: alone, verify: true},
		{name: "wide/copy-columns", measure: (*lab).copy, setup: columns, verify: true},
		{name: "wide/copy-megabyte-rows", measure: (*lab).copy, setup: blobs, verify: true},
		{name: "wide/backlog-partitions", measure: (*lab).backlog, setup: partitions,
			changes: transactions(n(100), fmt.Sprintf("INSERT INTO events SELECT -g, mod(g, %d), '' FROM generate_series(i * 2000 - 1999, i * 2000) g", n(2000)))},
		{name: "wide/backlog-columns", measure: (*lab).backlog, setup: columns,
			changes: transactions(n(1000), "UPDATE survey SET q7 = i WHERE id BETWEEN i * 100 - 99 AND i * 100")},
		{name: "wide/backlog-megabyte-rows", measure: (*lab).backlog, setup: blobs,
			changes: transactions(n(300), "UPDATE files SET content = content || 'x' WHERE id = i")},
		{name: "wide/backlog-uuid-keys", measure: (*lab).backlog,
			setup: fmt.Sprintf(`CREATE TABLE grants AS SELECT md5(mod(g, 1000)::text)::uuid AS tenant, md5(g::text)::uuid AS id, 0 AS level FROM generate_series(1, %d) g;
				ALTER TABLE grants ADD PRIMARY KEY (tenant, id);`, n(500_000)),
			changes: transactions(n(300_000), fmt.Sprintf(`a := 1 + floor(random() * %d);
				UPDATE grants SET level = i WHERE (tenant, id) = (md5(mod(a, 1000)::text)::uuid, md5(a::text)::uuid)`, n(500_000)))},
	}
}

// alone is for inputs on which the peers would take many minutes.
var alone = []variant{{name: lockstep}}
