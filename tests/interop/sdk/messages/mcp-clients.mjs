// Clients for the paid MCP tool `weather`, on three libraries. Each imports only its own library.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { NETWORK, SELLER_URL, V1_NETWORK } from "./shared.mjs";

/** @typedef {import("viem").LocalAccount} Account */
/** @typedef {import("./shared.mjs").BuyForecast} BuyForecast */

const CLIENT_INFO = { name: "buyer", version: "1" };

/** @param {string} path */
const createTransport = (path) => new StreamableHTTPClientTransport(new URL(`${SELLER_URL}/mcp/${path}`));

/**
 * @param {Account} account
 * @returns {Promise<BuyForecast>}
 */
export async function connectOfficialClient(account) {
  const { createx402MCPClient } = await import("@x402/mcp");
  const { ExactEvmScheme } = await import("@x402/evm/exact/client");
  const schemes = [{ network: NETWORK, client: new ExactEvmScheme(account) }];
  const client = createx402MCPClient({ ...CLIENT_INFO, schemes, autoPayment: true });
  await client.connect(createTransport("official"));
  return async (city) => {
    const result = await client.callTool("weather", { city });
    return { isPaid: result.paymentResponse?.success === true, text: result.content[0].text };
  };
}

/**
 * @param {Account} account
 * @returns {Promise<BuyForecast>}
 */
export async function connectAgentsClient(account) {
  const { withX402Client } = await import("agents/x402");
  const client = withX402Client(new Client(CLIENT_INFO), { account, network: NETWORK });
  await client.connect(createTransport("agents"));
  return async (city) => {
    const result = await client.callTool(null, { name: "weather", arguments: { city } });
    return { isPaid: result._meta?.["x402/payment-response"]?.success === true, text: result.content[0].text };
  };
}

/**
 * `x402-mcp` gives a model the tools to pay with. This calls them in the order that their descriptions prescribe.
 * @param {Account} account
 * @returns {Promise<BuyForecast>}
 */
export async function connectX402McpClient(account) {
  const { createMCPClient } = await import("@ai-sdk/mcp");
  const { withPayment } = await import("x402-mcp/client");
  const client = await createMCPClient({ transport: { type: "http", url: `${SELLER_URL}/mcp/x402-mcp/mcp` } });
  const tools = await (await withPayment(client, { account, network: V1_NETWORK })).tools();
  return async (city) => {
    const challenge = await tools.weather.execute({ city }, {});
    const [paymentRequirements] = challenge.structuredContent.accepts;
    const { paymentAuthorization } = await tools.generatePaymentAuthorization.execute({ paymentRequirements }, {});
    const result = await tools.weather.execute({ city, paymentAuthorization }, {});
    return { isPaid: result._meta?.["x402.payment-response"]?.success === true, text: result.content[0].text };
  };
}
