import { defineConfig } from "orval";

export default defineConfig({
  carom: {
    input: "openapi.json",
    output: {
      target: "carom_client.ts",
      client: "fetch",
      baseUrl: process.env.CAROM_SERVER,
      urlEncodeParameters: true,
    },
  },
});
