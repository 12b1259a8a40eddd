// Usage: node bundle.mjs FILE
// Verifies the bundle in FILE as docs/attest.md specifies, without any of sentinel's code. Prints the Merkle root, the
// hash and the recovered signer, and under `own` a new signature by a throwaway key.
import { readFileSync } from "node:fs";
import { concat, hashTypedData, recoverTypedDataAddress, sha256, stringToBytes } from "viem";
import { generatePrivateKey, privateKeyToAccount } from "viem/accounts";

const { items, header } = JSON.parse(readFileSync(process.argv[2], "utf8"));

/**
 * @param {string[]} entries At least one, in hexadecimal.
 * @returns {string} The Merkle tree hash, as in section 2.1 of RFC 6962.
 */
function computeMerkleRoot(entries) {
  if (entries.length === 1) return sha256(concat(["0x00", entries[0]]));
  const splitIndex = 2 ** Math.floor(Math.log2(entries.length - 1));
  return sha256(concat(["0x01", computeMerkleRoot(entries.slice(0, splitIndex)), computeMerkleRoot(entries.slice(splitIndex))]));
}

const itemHashes = items.map((item) => sha256(stringToBytes(JSON.stringify(item, Object.keys(item).sort()))));
const root = computeMerkleRoot(itemHashes);

const FIELDS = "string version,string createdAt,string since,string until,uint64 itemCount,bytes32 merkleRoot,address signer";
/**
 * @param {string} signer An address.
 * @returns {import("viem").TypedDataDefinition} The bundle header that `signer` signs.
 */
const buildTypedData = (signer) => ({
  domain: { name: "Sentinel", version: "1" },
  types: { Bundle: FIELDS.split(",").map((field) => field.split(" ")).map(([type, name]) => ({ type, name })) },
  primaryType: "Bundle",
  message: {
    version: "1",
    createdAt: header.created_at,
    since: header.since ?? "",
    until: header.until ?? "",
    itemCount: BigInt(items.length),
    merkleRoot: root,
    signer,
  },
});

const account = privateKeyToAccount(generatePrivateKey());
console.log(JSON.stringify({
  root,
  hash: hashTypedData(buildTypedData(header.signer)),
  signer: await recoverTypedDataAddress({ ...buildTypedData(header.signer), signature: header.signature }),
  own: { signer: account.address, signature: await account.signTypedData(buildTypedData(account.address)) },
}));
