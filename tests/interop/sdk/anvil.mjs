// Runs anvil on a free loopback port until this process exits.
import { spawn } from "node:child_process";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

/**
 * Starts anvil with the command-line `options`, and returns its URL.
 * @param {string[]} options
 * @returns {Promise<string>}
 */
export function startAnvil(options) {
  const program = fileURLToPath(new URL("node_modules/.bin/anvil", import.meta.url));
  const anvil = spawn(process.execPath, [program, "--host", "127.0.0.1", "--port", "0", ...options], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  process.on("exit", () => anvil.kill());
  return new Promise((resolve) => {
    createInterface(anvil.stdout).on("line", (line) => {
      if (line.startsWith("Listening on ")) resolve(`http://${line.split(" ").at(-1)}`);
    });
  });
}
