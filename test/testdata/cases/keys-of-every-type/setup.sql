-- Keys, values and whole-row identities of types whose equality, array form or binary form is out of the ordinary.
CREATE EXTENSION hstore; CREATE EXTENSION ltree; CREATE EXTENSION cube;
CREATE TYPE mood AS ENUM ('sad', 'ok', 'glad');
CREATE TYPE pair AS (m mood, ms mood[]);
CREATE TYPE floatrange AS RANGE (subtype = float8);
CREATE DOMAIN positive AS int CHECK (VALUE > 0);
CREATE DOMAIN tags AS varchar(3)[];
CREATE DOMAIN feeling AS mood;
CREATE TABLE samples (n serial, type text, a text, b text, c text);
INSERT INTO samples (type, a, b, c) VALUES
 ('mood', 'sad', 'ok', 'glad'), ('mood[]', '{sad}', '{}', '{ok,NULL}'), ('pair', '(ok,{sad})', '(,)', '(glad,{})'), ('pair[]', '{"(ok,)"}', '{NULL}', '{}'),
 ('floatrange', '[1,2)', 'empty', '(,0.1]'), ('floatmultirange', '{[1,2)}', '{}', '{(,0],[5,6]}'), ('tstzrange', '[2020-01-01,)', 'empty', '(,)'),
 ('positive', '1', '2', '3'), ('positive[]', '{1}', '{2}', '{3,4}'), ('tags', '{a}', '{}', '{abc,NULL}'), ('tags[]', '{"{a}"}', '{}', '{NULL}'), ('feeling[]', '{ok}', '{}', '{sad}'),
 ('hstore', 'a=>1', '', 'a=>NULL'), ('ltree', 'a.b', '', 'a'), ('cube', '(1,2)', '(0)', '(1),(2)'), ('inet', '10.0.0.1/8', '::1', '10.0.0.1'), ('cidr', '10.0.0.0/8', '::/0', '10.0.0.0/9'),
 ('macaddr8', '08:00:2b:01:02:03', '08:00:2b:01:02:04', '08:00:2b:01:02:05'), ('tsvector', 'a:1A b', '', 'c'), ('pg_lsn', '0/1', 'FF/0', '0/0'),
 ('xid8', '1', '9999999999', '0'), ('tid', '(0,1)', '(1,1)', '(9,9)'), ('name', 'a', '', 'B'), ('"char"', 'a', 'b', 'c'), ('char(3)', 'a', '', 'abc'), ('varchar(3)', 'a ', 'a', ''),
 ('varbit(4)', '1', '', '10'), ('bool[]', '{t}', '{f}', '{}'), ('uuid', '00000000-0000-0000-0000-000000000000', 'ffffffff-ffff-ffff-ffff-ffffffffffff', '00000000-0000-0000-0000-000000000001'),
 ('timestamp(0)', '2020-01-01', 'infinity', '2020-01-02'), ('interval year', '1', '2', '3'), ('numeric(4,1)', '1', 'NaN', '-0.1');
SELECT format('CREATE TABLE keyed_%1$s (k %2$s PRIMARY KEY, v %2$s, n int); CREATE TABLE bag_%1$s (v %2$s, n int);
  INSERT INTO keyed_%1$s VALUES (%3$L, %3$L, 0), (%4$L, NULL, 0); INSERT INTO bag_%1$s SELECT v, n FROM keyed_%1$s, generate_series(1, 2)', n, type, a, b) FROM samples \gexec
