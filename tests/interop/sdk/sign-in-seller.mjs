// A paid API on the official middleware, which serves a past purchase again to a client that signs in.
// Prints its port once it listens. GET /report gives the totals that were signed and settled.
import { ExactEvmScheme } from "@x402/evm/exact/server";
import { paymentMiddleware, x402ResourceServer } from "@x402/express";
import {
  createSIWxResourceServerExtension, declareSIWxExtension, InMemorySIWxStorage,
} from "@x402/extensions/sign-in-with-x";
import express from "express";
import { MockFacilitator } from "./facilitator.mjs";

const network = "eip155:84532";
const accepts = { scheme: "exact", network, payTo: "0x1111111111111111111111111111111111111111", price: "$0.02" };
const facilitator = new MockFacilitator([network]);
const signIn = createSIWxResourceServerExtension({ storage: new InMemorySIWxStorage(), origin: "https://seller.test" });
const resourceServer = new x402ResourceServer(facilitator).register(network, new ExactEvmScheme()).registerExtension(signIn);

const app = express();
app.use(paymentMiddleware({ "/exact": { accepts, extensions: declareSIWxExtension() } }, resourceServer));
app.get("/exact", (_, response) => response.json({ seller: "requested" }));
app.get("/report", (_, response) => response.json(facilitator.getReport()));
const server = app.listen(0, "127.0.0.1", () => console.log(String(server.address().port)));
server.keepAliveTimeout = 0;
