// A paid API on Circle's Gateway middleware. Prints its port once it listens.
// It also stands in for Circle's hosted Gateway API: it verifies each signature, and GET /report gives the totals.
import { once } from "node:events";
import { CHAIN_CONFIGS } from "@circle-fin/x402-batching/client";
import { createGatewayMiddleware } from "@circle-fin/x402-batching/server";
import { authorizationTypes } from "@x402/evm";
import express from "express";
import { verifyTypedData } from "viem";

const { chain, usdc, gatewayWallet } = CHAIN_CONFIGS.baseSepolia;
const network = `eip155:${chain.id}`;
const domain = { name: "GatewayWalletBatched", version: "1", chainId: chain.id, verifyingContract: gatewayWallet };
/** @type {Map<string, number>} The amount of each valid authorization, by nonce. */
const signed = new Map();
/** @type {Map<string, number>} */
const settled = new Map();

/**
 * Verifies the signature of a payment, and records its amount in `amounts` if it is valid.
 * @param {import("@x402/core/types").PaymentPayload} payment
 * @param {Map<string, number>} amounts
 * @returns {Promise<boolean>}
 */
async function recordPayment({ payload: { authorization, signature } }, amounts) {
  const typedData = { domain, types: authorizationTypes, primaryType: "TransferWithAuthorization" };
  const isValid = await verifyTypedData({ ...typedData, message: authorization, address: authorization.from, signature });
  if (isValid) amounts.set(authorization.nonce, Number(authorization.value));
  return isValid;
}

/**
 * @param {Map<string, number>} amounts
 * @returns {number}
 */
const sumAmounts = (amounts) => amounts.values().reduce((sum, amount) => sum + amount, 0);

const app = express();
const server = app.listen(0, "127.0.0.1");
server.keepAliveTimeout = 0;
await once(server, "listening");
const { port } = server.address();

app.get("/v1/x402/supported", (_, response) => {
  const extra = { ...domain, assets: [{ symbol: "USDC", address: usdc, decimals: 6 }] };
  response.json({ kinds: [{ x402Version: 2, scheme: "exact", network, extra }], extensions: [], signers: {} });
});
app.post("/v1/x402/verify", express.json(), async ({ body }, response) =>
  response.json({ isValid: await recordPayment(body.paymentPayload, signed) }));
app.post("/v1/x402/settle", express.json(), async ({ body }, response) =>
  response.json({ success: await recordPayment(body.paymentPayload, settled), transaction: crypto.randomUUID(), network }));
app.get("/report", (_, response) => response.json({
  signed_total_atomic: sumAmounts(signed),
  settled_total_atomic: sumAmounts(settled),
  nonces: [...signed.keys()],
}));

const gateway = createGatewayMiddleware({
  sellerAddress: "0x1111111111111111111111111111111111111111",
  facilitatorUrl: `http://127.0.0.1:${port}`,
});
app.get("/paid", gateway.require("$0.01"), (_, response) => response.json({ ok: true }));
console.log(String(port));
