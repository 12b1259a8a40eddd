// The protocol between a wallet test and its seller: the seller prints its port and its node's URL, and then answers
// each line of input, which names a command, with one line of JSON. It exits when its input closes.
import { once } from "node:events";
import { createInterface } from "node:readline";

/**
 * Listens on a free loopback port, and returns the port.
 * @param {import("express").Express} app
 * @returns {Promise<number>}
 */
export async function listenOnLoopback(app) {
  const server = app.listen(0, "127.0.0.1");
  server.keepAliveTimeout = 0;
  await once(server, "listening");
  return server.address().port;
}

/**
 * @param {import("express").Express} app
 * @param {string} nodeUrl
 * @param {Record<string, () => unknown>} commands
 * @returns {Promise<never>}
 */
export async function runSeller(app, nodeUrl, commands) {
  console.log(`${await listenOnLoopback(app)}\n${nodeUrl}`);
  for await (const line of createInterface(process.stdin)) {
    const result = await commands[line]();
    console.log(JSON.stringify(result ?? null, (_, value) => (typeof value === "bigint" ? Number(value) : value)));
  }
  return process.exit();
}
