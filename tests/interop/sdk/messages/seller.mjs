// Sells a weather forecast for one cent over MCP and A2A, with each library's own server. Prints its port.
// GET /report returns the amounts that the facilitator has verified and settled.
import { once } from "node:events";
import { HTTPFacilitatorClient, x402ResourceServer } from "@x402/core/server";
import { ExactEvmScheme } from "@x402/evm/exact/server";
import express from "express";
import { MockFacilitator } from "../facilitator.mjs";
import { createA2aRouter } from "./a2a-server.mjs";
import { createMcpRouter } from "./mcp-servers.mjs";
import { NETWORK, RECIPIENT } from "./shared.mjs";

const facilitator = new MockFacilitator([NETWORK]);
const app = express();
app.get("/report", (_, response) => response.json(facilitator.getReport()));
app.get("/facilitator/supported", async (_, response) => response.json(await facilitator.getSupported()));
for (const operation of ["verify", "settle"]) {
  app.post(`/facilitator/${operation}`, express.json(), async ({ body }, response) => {
    const { paymentPayload, paymentRequirements } = body;
    // The facilitator reads x402 version 2. Version 1 has other names for the network and the amount.
    const { network, amount = paymentRequirements.maxAmountRequired } = paymentRequirements;
    const result = await facilitator[operation](paymentPayload, { ...paymentRequirements, network: NETWORK, amount });
    response.json({ ...result, network });
  });
}

const server = app.listen(0, "127.0.0.1");
// Under load, the keep-alive timeout can close a connection on which a request has already arrived.
server.keepAliveTimeout = 0;
await once(server, "listening");
const { port } = server.address();

const facilitatorUrl = `http://127.0.0.1:${port}/facilitator`;
const resourceServer = new x402ResourceServer(new HTTPFacilitatorClient({ url: facilitatorUrl }));
await resourceServer.register(NETWORK, new ExactEvmScheme()).initialize();
const accepts = await resourceServer.buildPaymentRequirements({
  scheme: "exact", network: NETWORK, payTo: RECIPIENT, price: "$0.01",
});

// The first two paid requests for the city "Atlantis" fail, after verification and before settlement.
let remainingFailures = 2;

/** @type {import("./shared.mjs").GetForecast} */
const getForecast = (city) => (city === "Atlantis" && remainingFailures-- > 0 ? undefined : `Sunny in ${city}`);

const options = { facilitatorUrl, resourceServer, accepts, getForecast };
app.use("/mcp", createMcpRouter(options));
app.use("/a2a", createA2aRouter(options));
console.log(String(port));
