// Usage: node eas.mjs NPM_PACKAGE_DIRECTORY
// Deploys the real EAS contracts to a local chain, at Base's addresses, and prints the node's URL.
// Each line of input is a JSON array with a command and its arguments, and is answered with one line of JSON.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { decodeAbiParameters, parseAbiParameters, parseEther } from "viem";
import { client, url } from "./chain.mjs";

/**
 * Runs a contract's constructor, which fills in its immutable values, and copies the resulting code.
 * @param {string} name The name of the contract.
 * @param {string} address The address that receives the code.
 * @param {unknown[]} args The constructor's arguments.
 * @returns {Promise<{abi: import("viem").Abi, address: string}>} The contract at `address`.
 */
async function deployAt(name, address, args) {
  const artifactPath = `${process.argv[2]}/artifacts/contracts/${name}.sol/${name}.json`;
  const { abi, bytecode } = JSON.parse(readFileSync(artifactPath, "utf8"));
  const hash = await client.deployContract({ abi, bytecode, args });
  const { contractAddress } = await client.waitForTransactionReceipt({ hash });
  await client.setCode({ address, bytecode: await client.getCode({ address: contractAddress }) });
  return { abi, address };
}

const registry = await deployAt("SchemaRegistry", "0x4200000000000000000000000000000000000020", []);
const eas = await deployAt("EAS", "0x4200000000000000000000000000000000000021", [registry.address]);

const commands = {
  fund: (address) => client.setBalance({ address, value: parseEther("1") }),
  // Returns the number of transactions that `address` has sent.
  sent: (address) => client.getTransactionCount({ address }),
  transaction: (hash) => client.getTransaction({ hash }),
  async mineSlowly() {
    await client.setAutomine(false);
    await client.setIntervalMining({ interval: 1 });
  },
  async read(uid) {
    const attestation = await client.readContract({ ...eas, functionName: "getAttestation", args: [uid] });
    const { schema } = await client.readContract({ ...registry, functionName: "getSchema", args: [attestation.schema] });
    return { ...attestation, values: decodeAbiParameters(parseAbiParameters(schema), attestation.data) };
  },
  async revoke(uid) {
    const { attester, schema } = await commands.read(uid);
    await client.impersonateAccount({ address: attester });
    const args = [{ schema, data: { uid, value: 0n } }];
    const hash = await client.writeContract({ ...eas, account: attester, functionName: "revoke", args });
    return (await client.waitForTransactionReceipt({ hash })).status;
  },
};

console.log(url);
for await (const line of createInterface(process.stdin)) {
  const [name, ...args] = JSON.parse(line);
  const result = await commands[name](...args);
  console.log(JSON.stringify(result ?? null, (_, value) => (typeof value === "bigint" ? String(value) : value)));
}
process.exit();
