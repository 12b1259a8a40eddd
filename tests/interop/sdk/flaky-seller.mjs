// The official Express middleware with injected failures. /exact?fault=MODE&times=N fails the first N paid requests for
// that URL. Prints its port once it listens. GET /report returns the totals and the number of distinct authorizations.
import { ExactEvmScheme } from "@x402/evm/exact/server";
import { paymentMiddleware, x402ResourceServer } from "@x402/express";
import express from "express";
import { MockFacilitator } from "./facilitator.mjs";

const network = "eip155:84532";
const accepts = { scheme: "exact", network, payTo: "0x1111111111111111111111111111111111111111", price: "$0.01" };
const facilitator = new MockFacilitator([network]);
const resourceServer = new x402ResourceServer(facilitator).register(network, new ExactEvmScheme());
const failureReceipt = Buffer.from(JSON.stringify({ success: false, transaction: "", network })).toString("base64");

/** @type {Record<string, import("express").RequestHandler>} */
const failureHandlers = {
  reset: (request) => request.socket.destroy(),
  hang: () => {},
  error: (_, response) => response.status(500).json({}),
  // The seller keeps the authorization, and reports that settlement failed.
  lie: (_, response) => response.status(402).set("payment-response", failureReceipt).json({}),
  // The payment settles, and the response is lost.
  lose: (request, response, next) => {
    response.end = () => request.socket.destroy();
    next();
  },
};

const authorizations = new Set();
const failureCounts = new Map();
const app = express();
app.use((request, response, next) => {
  const payment = request.get("payment-signature");
  const failureCount = failureCounts.get(request.url) ?? 0;
  if (payment) authorizations.add(payment);
  if (!payment || failureCount >= Number(request.query.times)) return next();
  failureCounts.set(request.url, failureCount + 1);
  return failureHandlers[request.query.fault](request, response, next);
});
app.use(paymentMiddleware({ "/exact": { accepts } }, resourceServer));
app.get("/exact", (_, response) => response.json({ ok: true }));
app.get("/report", (_, response) => response.json({ ...facilitator.getReport(), authorizations: authorizations.size }));
const server = app.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
