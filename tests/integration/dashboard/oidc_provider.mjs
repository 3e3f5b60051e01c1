// Runs oidc-provider on loopback. The package must be installed in the working directory.
// Arguments: the port, the client's redirect URI, and a JSON file that maps each user to their groups.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import process from "node:process";

/** @type {typeof import("oidc-provider")} */
const { Provider } = createRequire(`${process.cwd()}/`)("oidc-provider");
const [port, redirectUri = "", usersPath = ""] = process.argv.slice(2);
const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });

const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "carom", client_secret: "client-secret", redirect_uris: [redirectUri] }],
  claims: { email: ["email", "email_verified"], profile: ["name"], groups: ["groups"] },
  jwks: { keys: [{ ...privateKey.export({ format: "jwk" }), kid: randomUUID() }] },
  pkce: { required: () => true },
  findAccount: (_context, accountId) => ({
    accountId,
    claims: async () => ({
      sub: accountId,
      email: `${accountId}@example.com`,
      email_verified: true,
      groups: JSON.parse(await readFile(usersPath, "utf8"))[accountId],
    }),
  }),
});
provider.listen(Number(port), "127.0.0.1");
