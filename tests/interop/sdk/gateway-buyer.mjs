// Usage: node gateway-buyer.mjs URL COUNT
// Buys URL with Circle's GatewayClient and a throwaway key. Prints the outcome of each purchase on a line.
import { GatewayClient } from "@circle-fin/x402-batching/client";
import { generatePrivateKey } from "viem/accounts";

const [url, count] = process.argv.slice(2);
// Paying makes no RPC call. The URL only replaces the client's default, which is a public node.
const client = new GatewayClient({ chain: "baseSepolia", privateKey: generatePrivateKey(), rpcUrl: "http://127.0.0.1:1" });
for (let index = 0; index < Number(count); index++) {
  console.log(await client.pay(url).then(({ formattedAmount }) => `paid ${formattedAmount}`, (error) => error.message));
}
