-- For pgbench: inserts the row of a plain create, one per commit. `n` counts each client's rows.
-- A code is a scattered 36-bit number in base64 and then "-", which none of carom's codes has.
\set n :n + 1
\set code ((:n * 64 + :client_id) * 1000000007 % 68719476736) << 4
\set high random(0, 9223372036854775806)
\set low random(0, 9223372036854775806)
INSERT INTO carom.links (id, key, owner, url, digest, created_at, host)
VALUES (nextval('pgbench_ids'), substr(encode(int8send(:code), 'base64'), 5, 6) || '-', 'admin',
        :url, int8send(:high) || int8send(:low), :now, 'www.example.com');
