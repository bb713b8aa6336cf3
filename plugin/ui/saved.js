// Keeps this tab's choices and jobs across a reload: a record in sessionStorage, and the files that
// it names in IndexedDB. Where a browser refuses either, the page goes on without it.

import { choicesIn } from "./request.js";

const KEY = `pixserve-job ${location.pathname}`;
const VERSION = 2;
const KEEP_MS = 24 * 3600 * 1000;

/** The files that this tab has stored, and their key, which starts with the time. */
let stored = { files: [], key: null };

function outcome(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function withFiles(action) {
  try {
    const opening = indexedDB.open("pixserve");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    const database = await outcome(opening);
    const request = action(database.transaction("files", "readwrite").objectStore("files"));
    database.close();
    return await outcome(request);
  } catch {
    return undefined;
  }
}

/** A tab that is duplicated hands on a record that says `isOpen`, and one that is reloaded does not. */
export function save({ model, rival, source, options, inputs, runs, leftovers }, isOpen = true) {
  const files = [];
  const work = { model, rival, file: source?.file, options, inputs, leftovers };
  work.runs = runs.map(({ request, job }) => ({ request, job }));
  const plain = JSON.parse(JSON.stringify(work, (_, value) => {
    if (!(value instanceof File)) return value;
    if (!files.includes(value)) files.push(value);
    return { $file: files.indexOf(value), name: value.name };
  }));
  if (files.length !== stored.files.length || files.some((file, at) => file !== stored.files[at])) {
    const [earlier, key] = [stored.key, [Date.now(), String(Math.random())]];
    stored = { files, key };
    if (files.length) withFiles((store) => store.put(files, key));
    if (earlier) withFiles((store) => store.delete(earlier));
  }
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ version: VERSION, isOpen, key: stored.key, work: plain }));
  } catch {
    // There is no room, or no permission.
  }
}

/** Gives what was saved, if anything. A file that is gone comes back empty. */
export async function load() {
  const work = await read().catch(() => null);
  withFiles((store) => store.delete(IDBKeyRange.upperBound([Date.now() - KEEP_MS]))); // of closed tabs
  return work;
}

async function read() {
  const record = JSON.parse(sessionStorage.getItem(KEY));
  if (record?.version === 1) return fromVersion1(record);
  if (record?.version !== VERSION) return null;
  const { key, isOpen } = record;
  const files = (key && await withFiles((store) => store.get(key))) ?? [];
  const work = JSON.parse(JSON.stringify(record.work), (_, value) =>
    value?.$file === undefined ? value : (files[value.$file] ??= new File([], value.name)));
  if (isOpen) { // its jobs and its stored files are the other tab's to remove
    for (const { job } of work.runs) if (job) job.isBorrowed = true;
  } else {
    stored = { files: key?.[0] > Date.now() - KEEP_MS ? files : [], key };
  }
  return work;
}

async function fromVersion1({ id, name, savedAt, request: choices }) {
  stored.key = [savedAt, id];
  const kept = await withFiles((store) => store.get(stored.key));
  const request = { ...choices, file: new File([], name), files: [], ...kept };
  return { ...choicesIn(request), file: request.file, runs: [{ request, job: { id } }] };
}
