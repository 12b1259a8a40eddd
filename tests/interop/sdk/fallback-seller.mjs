// Usage: node fallback-seller.mjs DIGIT [FAILURE_INTERVAL]
// One of several sellers of the same API, on the official middleware. Its payee address repeats DIGIT. One in every
// FAILURE_INTERVAL unpaid requests fails with 503. Prints its port, and then the target of each paid request.
import { ExactEvmScheme } from "@x402/evm/exact/server";
import { paymentMiddleware, x402ResourceServer } from "@x402/express";
import express from "express";
import { MockFacilitator } from "./facilitator.mjs";

const [digit, failureInterval] = process.argv.slice(2);
const network = "eip155:84532";
const accepts = { scheme: "exact", network, payTo: `0x${digit.repeat(40)}`, price: "$0.01" };
const resourceServer = new x402ResourceServer(new MockFacilitator([network])).register(network, new ExactEvmScheme());

let unpaidCount = 0;
const app = express();
app.use((request, response, next) => {
  if (request.get("payment-signature")) console.log(request.url);
  else if (++unpaidCount % Number(failureInterval) === 0) return response.status(503).json({});
  return next();
});
app.use(paymentMiddleware({ "/exact": { accepts, mimeType: "application/json" } }, resourceServer));
app.get("/exact", (_, response) => response.json({ seller: digit }));
const server = app.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
server.keepAliveTimeout = 0;
