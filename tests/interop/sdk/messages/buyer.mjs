// Usage: buyer.mjs CITY COUNT CLIENT [FLAG...]
// Buys COUNT forecasts in sequence with one throwaway key, and prints the same JSON object as ../buyer.mjs.
// With the flag "overpay", the client reads each price of one cent as two cents.
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";
import { connectA2aClient } from "./a2a-client.mjs";
import { connectAgentsClient, connectOfficialClient, connectX402McpClient } from "./mcp-clients.mjs";

const CONNECTORS = {
  a2a: connectA2aClient,
  agents: connectAgentsClient,
  official: connectOfficialClient,
  "x402-mcp": connectX402McpClient,
};

const [city, count, clientName, ...flags] = process.argv.slice(2);

if (flags.includes("overpay")) {
  const originalFetch = fetch;
  globalThis.fetch = async (input, init) => {
    const response = await originalFetch(input, init);
    if (response.status !== 200) return response;
    return new Response((await response.text()).replaceAll(/"10000\b/g, '"20000'), response);
  };
}

let signatureCount = 0;
const account = privateKeyToAccount(generatePrivateKey());
const { signTypedData } = account;
account.signTypedData = (typedData) => {
  signatureCount++;
  return signTypedData(typedData);
};

const buyForecast = await CONNECTORS[clientName](account, flags);
const results = [];
while (results.length < Number(count)) {
  try {
    const { isPaid, text } = await buyForecast(city);
    results.push({ status: isPaid && text === `Sunny in ${city}` ? 200 : null, body: text });
  } catch (error) {
    // A client that throws on a 403 includes the refusal's JSON in the error message.
    results.push({ status: null, body: error.message.match(/\{.*\}/s)?.[0] ?? error.message });
  }
}
console.log(JSON.stringify({ signed: signatureCount, results }));
