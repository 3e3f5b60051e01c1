// Checks that the generated TypeScript client has a function for every operation, and that its JSON,
// file and image bodies work against the node at CAROM_SERVER.

import assert from "node:assert/strict";
import * as client from "./carom_client.ts";
import document from "./openapi.json" with { type: "json" };

const options = { headers: { Authorization: `Bearer ${process.env.CAROM_API_KEY}` } };

for (const operations of Object.values(document.paths)) {
  for (const { operationId } of Object.values<{ operationId: string }>(operations)) {
    assert.ok(operationId in client, `the client has no function ${operationId}`);
  }
}

const rows: client.Fields[] = [{ url: "https://example.com/ts", alias: "ts/batch" }, { url: "no-scheme" }];
const batch = await client.createLinks({ urls: rows }, options);
assert.ok(batch.status === 200);
assert.deepEqual(
  batch.data.results.map((result) => ("code" in result ? result.code : result.status)),
  ["ts/batch", 400],
);
// @ts-expect-error: A batch row is typed.
const invalidBatch: client.Batch = { urls: [{ url: 5 }] };
assert.equal(invalidBatch.urls.length, 1);

const file = new Blob(["code,url\nts-import,https://example.com/imported\n"]);
assert.equal((await client.importLinks(file, {}, options)).status, 200);
const link = await client.getLink("ts-import", {}, options);
assert.ok(link.status === 200);
assert.equal(link.data.url, "https://example.com/imported");

const qrCode = await client.getQrCode("ts/batch", { format: "png" }, options);
assert.ok(qrCode.status === 200);
assert.match(await new Response(qrCode.data).text(), /^.PNG/);

for (const format of ["jsonl", "csv"] as const) {
  const exported = await client.exportLinks({ format }, options);
  assert.ok(exported.status === 200 && "stream" in exported);
  assert.match(await exported.stream.text(), /ts-import/);
}
