// Keeps this tab's job across a reload: its id and choices in sessionStorage, and its files in
// IndexedDB. Where a browser refuses either, the page goes on without it.

const KEY = `pixserve-job ${location.pathname}`;
const KEEP_MS = 24 * 3600 * 1000;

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

export function savedJob() {
  try {
    const job = JSON.parse(sessionStorage.getItem(KEY));
    return job?.version === 1 ? job : null;
  } catch {
    return null;
  }
}

export function save(job, files) {
  const savedAt = Date.now();
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ ...job, savedAt, version: 1 }));
  } catch {
    return Promise.resolve();
  }
  return withFiles((store) => store.put(files, [savedAt, job.id]));
}

export const filesOf = (job) => withFiles((store) => store.get([job.savedAt, job.id]));

export function forget(job) {
  if (savedJob()?.id === job.id) sessionStorage.removeItem(KEY);
  withFiles((store) => store.delete([job.savedAt, job.id]));
}

/** Those of tabs that were closed. */
export const dropOldFiles = () =>
  withFiles((store) => store.delete(IDBKeyRange.upperBound([Date.now() - KEEP_MS])));
