// Matches requests with Netlify's own matcher, which must be installed in the working directory.
// Reads `{list, requests}` as JSON from stdin, and prints each request's `[status, target]`.

import { createRequire } from "node:module";
import process from "node:process";
import { json } from "node:stream/consumers";

/**
 * @typedef {{ status: number, to: string }} Rule
 * @typedef {{ match(request: object): Rule | null }} Matcher
 * @type {{ parsePlain(list: string, options: object): Promise<Matcher> }}
 */
const redirector = createRequire(`${process.cwd()}/`)("netlify-redirector");
const { list, requests } = /** @type {{ list: string, requests: string[] }} */ (await json(process.stdin));
const matcher = await redirector.parsePlain(list, {});

const responses = requests.map((requestTarget) => {
  const [path, query = ""] = requestTarget.split("?");
  const rule = matcher.match({
    scheme: "https",
    host: "www.example.org",
    path,
    query,
    getHeader: () => "",
    getCookie: () => "",
  });
  return rule ? [rule.status, rule.to] : [404, ""];
});
process.stdout.write(JSON.stringify(responses));
