// Usage: node sign-offers.mjs CHALLENGES_FILE
// Signs each challenge in a JSON list with the official EVM clients and a throwaway key, without any network.
// Prints a JSON list with the payment for each, or null where the client would not sign.
import { readFileSync } from "node:fs";
import { registerBatchScheme } from "@circle-fin/x402-batching/client";
import { AuthCaptureEvmScheme } from "@x402/evm/auth-capture/client";
import { BatchSettlementEvmScheme } from "@x402/evm/batch-settlement/client";
import { ExactEvmScheme } from "@x402/evm/exact/client";
import { ExactEvmSchemeV1 } from "@x402/evm/exact/v1/client";
import { UptoEvmScheme } from "@x402/evm/upto/client";
import { x402Client } from "@x402/fetch";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";

const signer = privateKeyToAccount(generatePrivateKey());
const client = new x402Client()
  .register("eip155:*", new UptoEvmScheme(signer))
  .register("eip155:*", new AuthCaptureEvmScheme(signer))
  .register("eip155:*", new BatchSettlementEvmScheme(signer))
  .registerV1("base-sepolia", new ExactEvmSchemeV1(signer))
  .setSpendControls(false);
registerBatchScheme(client, { signer, fallbackScheme: new ExactEvmScheme(signer) });

const payments = [];
for (const challenge of JSON.parse(readFileSync(process.argv[2], "utf8"))) {
  payments.push(await client.createPaymentPayload(challenge).catch(() => null));
}
console.log(JSON.stringify(payments));
