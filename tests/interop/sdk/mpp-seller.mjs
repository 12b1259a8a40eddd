// A paid API on loopback, built on the mppx server with its default settings. Prints its port once it listens.
// POST /rpc is the mock Tempo node. GET /report returns the on-chain totals, which a budget must bound.
import { randomBytes } from "node:crypto";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import express from "express";
import { Store } from "mppx";
import { evm, Mppx, NodeListener, Request, tempo, Transport } from "mppx/server";
import { createClient, http } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";
import { tempoModerato } from "viem/chains";
import { WebSocketServer } from "ws";
import { TempoNode } from "./tempo-node.mjs";

const REALM = process.env.MPP_REALM ?? "seller.test";
const TOKEN_COUNT = 8;
const CENT = { amount: "0.01" };
const PER_TOKEN = { ...CENT, unitType: "token", suggestedDeposit: "0.03" };
const OTHER_RECIPIENT = "0x2222222222222222222222222222222222222222";

const app = express();
const server = app.listen(0, "127.0.0.1");
server.keepAliveTimeout = 0;
await new Promise((resolve) => server.once("listening", resolve));

const node = new TempoNode();
const account = privateKeyToAccount(generatePrivateKey());
const transport = http(`http://127.0.0.1:${server.address().port}/rpc`);
const client = createClient({ account, chain: tempoModerato, transport, pollingInterval: 50 });
let authorizedAtomic = 0;

/**
 * @param {Function} createMethod A method of `mppx/server`.
 * @param {object} [methodOptions]
 * @param {object} [serverOptions]
 * @returns {object} An mppx server.
 */
function createSeller(createMethod, methodOptions, serverOptions) {
  const defaults = { account, testnet: true, store: Store.memory(), getClient: () => client };
  const methods = [createMethod({ ...defaults, ...methodOptions })];
  return Mppx.create({ methods, realm: REALM, secretKey: randomBytes(32).toString("hex"), ...serverOptions });
}

/**
 * @param {{charge: () => Promise<void>}} stream
 * @returns {AsyncIterable<string>}
 */
async function* generateTokens(stream) {
  for (let index = 0; index < TOKEN_COUNT; index++) {
    await stream.charge();
    yield `token-${index}`;
  }
}

/**
 * @param {string} path
 * @param {Function} requirePayment An mppx route handler.
 * @param {Function} [generateStream] Makes the route stream tokens instead of returning JSON.
 * @returns {void}
 */
function addRoute(path, requirePayment, generateStream) {
  app.all(path, async (request, response) => {
    const result = await requirePayment(Request.fromNodeListener(request, response));
    const content = generateStream ?? Response.json({ ok: true });
    const reply = result.status === 402 ? result.challenge : await result.withReceipt(content);
    await NodeListener.sendResponse(response, reply);
  });
}

const evmSeller = createSeller(() => evm.charge({
  currency: evm.assets.baseSepolia.USDC,
  recipient: account.address,
  settle: async ({ payload }) => {
    authorizedAtomic += Number(payload.value);
    return { reference: payload.nonce };
  },
}));
const chargeSeller = createSeller(tempo.charge);
const sponsor = { feePayer: privateKeyToAccount(generatePrivateKey()) };
addRoute("/evm", evmSeller.charge(CENT));
addRoute("/charge", chargeSeller.charge(CENT));
addRoute("/nickel", chargeSeller.charge({ amount: "0.05" }));
addRoute("/zero", chargeSeller.charge({ amount: "0" }));
addRoute("/split", chargeSeller.charge({ ...CENT, splits: [{ amount: "0.001", recipient: OTHER_RECIPIENT }] }));
addRoute("/sponsored", createSeller(tempo.charge, sponsor).charge(CENT));
addRoute("/session", createSeller(tempo.session).session(PER_TOKEN));
addRoute("/stream", createSeller(tempo.session, { sse: true }).session(PER_TOKEN), generateTokens);
const sponsoredStreamSeller = createSeller(tempo.session, { sse: true, ...sponsor });
addRoute("/sponsored-stream", sponsoredStreamSeller.session(PER_TOKEN), generateTokens);

const socketSeller = createSeller(tempo.session);
const socketRoute = socketSeller.session(PER_TOKEN);
addRoute("/socket", socketRoute);
new WebSocketServer({ server }).on("connection", (socket) =>
  socketSeller.tempo.session.serveWebSocket({
    socket, route: socketRoute, url: "http://seller.test/socket", generate: generateTokens,
  }));

const overMcp = { transport: Transport.mcpSdk() };
const tools = {
  charge: createSeller(tempo.charge, {}, overMcp).charge(CENT),
  nickel: createSeller(tempo.charge, {}, overMcp).charge({ amount: "0.05" }),
  session: createSeller(tempo.session, {}, overMcp).session(PER_TOKEN),
};
app.post("/mcp", async (request, response) => {
  const mcp = new McpServer({ name: "seller", version: "1" });
  for (const [name, requirePayment] of Object.entries(tools)) {
    mcp.registerTool(name, {}, async (extra) => {
      const result = await requirePayment(extra);
      if (result.status === 402) throw result.challenge;
      return result.withReceipt({ content: [{ type: "text", text: "ok" }] });
    });
  }
  const mcpTransport = new StreamableHTTPServerTransport({ sessionIdGenerator: undefined });
  await mcp.connect(mcpTransport);
  await mcpTransport.handleRequest(request, response);
});

app.post("/rpc", express.json(), (request, response) => response.json(node.handleRequest(request.body)));
app.get("/report", (_, response) => response.json({
  signed_total_atomic: node.debitedAtomic + authorizedAtomic,
  settled_total_atomic: node.debitedAtomic + authorizedAtomic - node.unclaimedAtomic,
  nonces: [],
}));

export const { port } = server.address();
console.log(String(port));
