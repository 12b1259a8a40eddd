// Usage: node sign-in-buyer.mjs URL USER_NAME
// Requests URL with the official client, which signs in before it pays. Its throwaway key is the hash of USER_NAME.
// Prints the response's status and JSON body as one JSON object.
import { ExactEvmScheme } from "@x402/evm/exact/client";
import { createSIWxClientExtension } from "@x402/extensions/sign-in-with-x";
import { wrapFetchWithPayment, x402Client } from "@x402/fetch";
import { keccak256, toHex } from "viem";
import { privateKeyToAccount } from "viem/accounts";

const [url, userName] = process.argv.slice(2);
const account = privateKeyToAccount(keccak256(toHex(userName)));
const client = new x402Client()
  .register("eip155:*", new ExactEvmScheme(account))
  .registerExtension(createSIWxClientExtension({ signers: [account] }));
const response = await wrapFetchWithPayment(fetch, client)(url);
console.log(JSON.stringify({ status: response.status, body: await response.json() }));
