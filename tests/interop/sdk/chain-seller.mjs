// The official Express middleware and facilitator on a real local chain. Each route has a different payment outcome.
// Prints its port and the node's URL. It then answers each line of input with the payers' total balance decrease.
// "settle" first settles the deferred payments, and "finalize" first mines until the current block is finalized.
import { createInterface } from "node:readline";
import { x402Facilitator } from "@x402/core/facilitator";
import { decodePaymentSignatureHeader } from "@x402/core/http";
import { toFacilitatorEvmSigner } from "@x402/evm";
import { ExactEvmScheme as ExactFacilitator } from "@x402/evm/exact/facilitator";
import { ExactEvmScheme } from "@x402/evm/exact/server";
import { paymentMiddleware, x402ResourceServer } from "@x402/express";
import express from "express";
import { client, token, url } from "./chain.mjs";

const INITIAL_BALANCE = 10_000_000n;
const network = "eip155:84532";
const terms = { scheme: "exact", network, payTo: "0x1111111111111111111111111111111111111111" };
// The facilitator requires at least six seconds of remaining validity.
const shortLivedTerms = { ...terms, maxTimeoutSeconds: 15 };
const routes = {
  "/settled": { accepts: { ...terms, price: "$0.01" } },
  "/denied": { accepts: { ...terms, price: "$0.02" } }, // Settles, but reports a failure.
  "/late": { accepts: { ...terms, price: "$0.04" } }, // Responds with 500, and settles later.
  "/failed": { accepts: { ...shortLivedTerms, price: "$0.08" } }, // Responds with 500, and never settles.
  "/claimed": { accepts: { ...shortLivedTerms, price: "$0.16" } }, // Reports success, but never settles.
};

const officialFacilitator = new x402Facilitator()
  .register(network, new ExactFacilitator(toFacilitatorEvmSigner({ ...client, address: client.account.address })));
const facilitator = {
  /** @returns {Promise<import("@x402/core/types").SupportedResponse>} */
  getSupported: async () => officialFacilitator.getSupported(),
  verify: officialFacilitator.verify.bind(officialFacilitator),
  /**
   * @param {import("@x402/core/types").PaymentPayload} payment
   * @param {import("@x402/core/types").PaymentRequirements} requirements
   * @returns {Promise<import("@x402/core/types").SettleResponse>}
   */
  async settle(payment, requirements) {
    const route = new URL(payment.resource.url).pathname;
    if (route === "/claimed") return { success: true, transaction: `0x${"ab".repeat(32)}`, network };
    const receipt = await officialFacilitator.settle(payment, requirements);
    return route === "/denied" ? { success: false, errorReason: "timeout", transaction: "", network } : receipt;
  },
};

const payers = new Set();
const deferredPayments = [];
const app = express();
app.use(async (request, _, next) => {
  const header = request.get("payment-signature");
  if (!header) return next();
  const payment = decodePaymentSignatureHeader(header);
  const { from } = payment.payload.authorization;
  if (request.path === "/late") deferredPayments.push(payment);
  if (!payers.has(from)) {
    payers.add(from);
    const hash = await client.writeContract({ ...token, functionName: "mint", args: [from, INITIAL_BALANCE] });
    await client.waitForTransactionReceipt({ hash });
  }
  next();
});
app.use(paymentMiddleware(routes, new x402ResourceServer(facilitator).register(network, new ExactEvmScheme())));
app.get(["/late", "/failed"], (_, response) => response.status(500).json({}));
app.get(Object.keys(routes), (_, response) => response.json({ ok: true }));
const server = app.listen(0, "127.0.0.1", () => console.log(`${server.address().port}\n${url}`));

for await (const line of createInterface(process.stdin)) {
  if (line === "settle") {
    for (const payment of deferredPayments) await officialFacilitator.settle(payment, payment.accepted);
  } else if (line === "finalize") {
    for (let block = 0; block < 3; block++) await client.request({ method: "evm_mine" });
  }

  let balanceDecrease = 0n;
  for (const payer of payers) {
    const balance = await client.readContract({ ...token, functionName: "balanceOf", args: [payer] });
    balanceDecrease += INITIAL_BALANCE - balance;
  }
  console.log(String(balanceDecrease));
}
process.exit();
