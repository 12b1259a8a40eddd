// The paid tool `weather` over streamable HTTP, on three libraries.
import { Readable } from "node:stream";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { createPaymentWrapper } from "@x402/mcp";
import { withX402 } from "agents/x402";
import express from "express";
import { createPaidMcpHandler } from "x402-mcp";
import { z } from "zod";
import { FAILURE_TEXT, NETWORK, RECIPIENT, V1_NETWORK } from "./shared.mjs";

/**
 * @param {(server: McpServer) => void} registerTools
 * @returns {import("express").RequestHandler}
 */
function createStatelessHandler(registerTools) {
  return async (request, response) => {
    const server = new McpServer({ name: "weather", version: "1" });
    registerTools(server);
    const transport = new StreamableHTTPServerTransport({ sessionIdGenerator: undefined });
    response.on("close", () => server.close());
    await server.connect(transport);
    await transport.handleRequest(request, response);
  };
}

/**
 * @param {(request: Request) => Promise<Response>} handleRequest
 * @returns {import("express").RequestHandler}
 */
function adaptFetchHandler(handleRequest) {
  return async (request, response) => {
    const { method, headers, originalUrl } = request;
    const init = { method, headers, body: Readable.toWeb(request), duplex: "half" };
    const reply = await handleRequest(new Request(`http://127.0.0.1${originalUrl}`, init));
    response.writeHead(reply.status, Object.fromEntries(reply.headers));
    Readable.from(reply.body ?? []).pipe(response);
  };
}

/**
 * @param {import("./shared.mjs").SellerOptions} options
 * @returns {import("express").Router}
 */
export function createMcpRouter({ facilitatorUrl, resourceServer, accepts, getForecast }) {
  const inputSchema = { city: z.string() };
  const facilitator = { url: facilitatorUrl };

  /** @param {{city: string}} input */
  const callWeather = async ({ city }) => {
    const forecast = getForecast(city);
    return { isError: !forecast, content: [{ type: "text", text: forecast ?? FAILURE_TEXT }] };
  };

  const router = express.Router();
  router.post("/official", createStatelessHandler((server) => {
    server.registerTool("weather", { inputSchema }, createPaymentWrapper(resourceServer, { accepts })(callWeather));
  }));
  router.post("/agents", createStatelessHandler((server) => {
    withX402(server, { network: NETWORK, recipient: RECIPIENT, facilitator })
      .paidTool("weather", "A forecast", 0.01, inputSchema, {}, callWeather);
  }));
  router.post("/x402-mcp/mcp", adaptFetchHandler(createPaidMcpHandler(
    (server) => server.paidTool("weather", "A forecast", { price: 0.01 }, inputSchema, {}, callWeather),
    {},
    { network: V1_NETWORK, recipient: RECIPIENT, facilitator, basePath: "/mcp/x402-mcp" },
  )));
  router.use((_, response) => response.sendStatus(405));
  return router;
}
