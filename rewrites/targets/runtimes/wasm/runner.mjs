// `node runner.mjs FOLDER` serves the onnxruntime-web that FOLDER can import.
// The requests and answers are those of running/serve.py and running/messages.py.

import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";

// By ONNX's codes.
const TYPES = {
  1: ["float32", Float32Array],
  2: ["uint8", Uint8Array],
  3: ["int8", Int8Array],
  4: ["uint16", Uint16Array],
  5: ["int16", Int16Array],
  6: ["int32", Int32Array],
  7: ["int64", BigInt64Array],
  9: ["bool", Uint8Array],
  10: ["float16", Uint16Array],
  11: ["float64", Float64Array],
  12: ["uint32", Uint32Array],
  13: ["uint64", BigUint64Array],
  21: ["uint4", Uint8Array],
  22: ["int4", Uint8Array],
};
const STRING = 8;
const FATAL_ONLY = { logSeverityLevel: 4 };

console.log = console.error; // the standard output carries the answers
const require = createRequire(path.join(process.argv[2], "index.js"));
let ort, session, outputs;

const verbs = {
  version: () => `onnxruntime-web ${ort.env.versions.web}`,

  async load(file, _, ports) {
    await session?.release();
    session = undefined;
    const folder = path.dirname(file);
    const externalData = fs
      .readdirSync(folder)
      .filter((name) => name.endsWith(".data"))
      .map((name) => ({ path: name, data: fs.readFileSync(path.join(folder, name)) }));
    const options = { executionProviders: ["wasm"], externalData, ...FATAL_ONLY };
    session = await ort.InferenceSession.create(fs.readFileSync(file), options);
    outputs = ports.map(([name]) => name);
    return null;
  },

  async run({ items }) {
    const feeds = Object.fromEntries(items.map(([name, data]) => [name, toTensor(data)]));
    const results = await session.run(feeds, FATAL_ONLY);
    return outputs.map((name) => results[name]);
  },
};

function toTensor(entry) {
  if (entry?.code === STRING) return new ort.Tensor("string", entry.texts, entry.shape);
  if (!TYPES[entry?.code]) throw new Error("JavaScript has no tensor for an input of this type");
  const [type, Elements] = TYPES[entry.code];
  return new ort.Tensor(type, new Elements(entry.data.buffer), entry.shape);
}

function send(message) {
  const blobs = [];
  const line = JSON.stringify(message, (_, value) => {
    if (!value?.dims) return value;
    const { type, dims: shape, data } = value;
    if (type === "string") return { code: STRING, shape, texts: data };
    blobs.push(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    const code = Number(Object.keys(TYPES).find((each) => TYPES[each][0] === type));
    return { code, shape, bytes: data.byteLength };
  });
  for (const blob of [Buffer.from(`${line}\n`), ...blobs]) {
    for (let done = 0; done < blob.length; ) done += fs.writeSync(1, blob, done);
  }
}

function read(count) {
  const bytes = new Uint8Array(count);
  for (let done = 0, more; done < count; done += more) {
    more = fs.readSync(0, bytes, done, count - done);
    if (!more) process.exit();
  }
  return bytes;
}

function receive() {
  const line = [];
  for (let byte; (byte = read(1)[0]) !== "\n".charCodeAt(0); ) line.push(byte);
  return JSON.parse(Buffer.from(line).toString(), (_, value) =>
    value?.bytes === undefined ? value : { ...value, data: read(value.bytes) },
  );
}

for (;;) {
  const [verb, ...rest] = receive();
  try {
    ort ??= require("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    ort.env.logLevel = "fatal";
    send([null, await verbs[verb](...rest)]);
  } catch (error) {
    // After a trap its memory cannot be trusted.
    if (error instanceof WebAssembly.RuntimeError) {
      console.error(error.message);
      process.exit(1);
    }
    send([String(error?.message ?? error).split("\nRequire stack")[0], null]);
  }
}
