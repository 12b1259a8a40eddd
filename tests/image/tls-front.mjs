// Usage: node tls-front.mjs ADDRESS BACKEND_PORT CERTIFICATE KEY
// Terminates TLS on port 443 of ADDRESS, and forwards each connection to BACKEND_PORT on loopback.
import { readFileSync } from "node:fs";
import { connect } from "node:net";
import { pipeline } from "node:stream";
import { createServer } from "node:tls";

const [address, backendPort, certificatePath, keyPath] = process.argv.slice(2);
createServer({ cert: readFileSync(certificatePath), key: readFileSync(keyPath) }, (client) => {
  pipeline(client, connect(Number(backendPort), "127.0.0.1"), client, () => client.destroy());
}).listen(443, address, () => console.log("listening"));
