// Streams an answer with a client made from the protos, and resumes the stream if it breaks.
// Usage: node stream.js [--address HOST:PORT[,HOST:PORT]] [--request JSON] PROMPT
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const MAX_FAILURES_IN_A_ROW = 8;

const definition = protoLoader.loadSync("tokenloom/v1/generation.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  keepCase: true,
  longs: String, // A seed may not fit a Number.
  arrays: true,
});
const { GenerationService } = grpc.loadPackageDefinition(definition).tokenloom.v1;

/** Notes a delta in the request, which then asks for only what is still to come. */
function remember(request, delta) {
  if (delta.fingerprint) request.fingerprint = delta.fingerprint;
  if (delta.seed !== undefined) request.seed = delta.seed;
  for (const { index = 0, token_ids, text = "" } of delta.outputs) {
    let progress = request.received.find((each) => each.index === index);
    if (!progress) request.received.push((progress = { index, token_ids: [], text_bytes: 0 }));
    progress.token_ids = progress.token_ids.concat(token_ids);
    progress.text_bytes += Buffer.byteLength(text); // Not text.length, which counts UTF-16 units.
  }
}

/** Milliseconds to wait before another try, or below zero if none can succeed. */
function pauseAfter(error, failures) {
  const backOff = 25 * 2 ** failures;
  const [hint] = error.metadata?.get("grpc-retry-pushback-ms") ?? [];
  if (hint !== undefined) return Number(hint) < 0 ? -1 : Math.max(Number(hint), backOff);
  // No gateway gave this status. These two are how a connection fails.
  return [grpc.status.UNAVAILABLE, grpc.status.INTERNAL].includes(error.code) ? backOff : -1;
}

/** Yields each delta once, however many calls that takes. The gateways are tried in turn. */
async function* stream(addresses, fields, metadata) {
  const request = { ...fields, received: [] };
  for (let turn = 0, failures = 0; ; turn++) {
    const address = addresses[turn % addresses.length];
    const client = new GenerationService(address, grpc.credentials.createInsecure());
    const call = client.GenerateStream(request, metadata);
    try {
      for await (const delta of call) {
        failures = 0;
        remember(request, delta);
        yield delta;
        if (delta.usage) return; // Only the last message has it.
      }
      throw new Error("the stream ended before its answer did");
    } catch (error) {
      const pause = pauseAfter(error, ++failures);
      if (pause < 0 || failures === MAX_FAILURES_IN_A_ROW) throw error;
      const tokens = request.received.reduce((sum, each) => sum + each.token_ids.length, 0);
      console.error(`${address}: ${grpc.status[error.code]}; going on after ${tokens} tokens`);
      await sleep(pause);
    } finally {
      call.cancel();
      client.close();
    }
  }
}

async function main() {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      address: { type: "string", default: "127.0.0.1:50051" },
      request: { type: "string", default: '{"max_new_tokens": 64}' },
    },
  });
  if (positionals.length !== 1) throw new Error("give one prompt, in quotes");
  const metadata = new grpc.Metadata();
  const key = process.env.TOKENLOOM_API_KEY;
  if (key) metadata.set("authorization", `Bearer ${key}`);

  const fields = { text: positionals[0], ...JSON.parse(values.request) };
  for await (const delta of stream(values.address.split(","), fields, metadata)) {
    for (const { index = 0, text = "" } of delta.outputs) {
      if (index === 0) process.stdout.write(text);
    }
  }
  process.stdout.write("\n");
}

main().catch((error) => {
  console.error(`Error: ${error.message}`);
  process.exitCode = 1;
});
