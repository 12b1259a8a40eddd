// Usage: node mandate.mjs sign|verify FILE
// `sign` signs the mandate's message with a throwaway key, using types that are copied from the documentation.
// `verify` recovers the signer from the typed data in FILE. Both print one JSON object.
import { readFileSync } from "node:fs";
import { hashTypedData, recoverTypedDataAddress } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";

const [action, path] = process.argv.slice(2);
const mandate = JSON.parse(readFileSync(path, "utf8"));
const FIELDS = "string agent,string[] domains,string[] categories,string[] payees,string network,"
  + "uint256 maxPerRequestMicroUsd,uint256 capMicroUsd,uint64 notBefore,uint64 expiry,bytes32 salt";

if (action === "sign") {
  const account = privateKeyToAccount(generatePrivateKey());
  const SpendMandate = FIELDS.split(",").map((field) => field.split(" ")).map(([type, name]) => ({ type, name }));
  const domain = { name: "Sentinel", version: "1" };
  const typedData = { domain, types: { SpendMandate }, primaryType: "SpendMandate", message: mandate.message };
  console.log(JSON.stringify({ signer: account.address, signature: await account.signTypedData(typedData) }));
} else {
  console.log(JSON.stringify({ signer: await recoverTypedDataAddress(mandate), digest: hashTypedData(mandate) }));
}
