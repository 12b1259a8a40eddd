// Usage: mcp-client.mjs CALLS COMMAND...
// Lists a stdio server's tools with the official client, and makes CALLS, a JSON array of [name, arguments] pairs.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [calls, command, ...args] = process.argv.slice(2);
const client = new Client({ name: "interop", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: { SENTINEL_HOME: process.env.SENTINEL_HOME } }));
const { tools } = await client.listTools();
const results = [];
for (const [name, input] of JSON.parse(calls)) results.push(await client.callTool({ name, arguments: input }));
await client.close();
console.log(JSON.stringify({ tools: tools.map(({ name }) => name), results }));
