// Checks the user's files. A browser reads one from the disk anew for each request.

const END_BYTES = 2 ** 12;

/** How each file began and ended when it was chosen. */
const ends = new WeakMap();

async function endsOf(file) {
  const bytes = await new Blob([file.slice(0, END_BYTES), file.slice(-END_BYTES)]).arrayBuffer();
  return new Uint8Array(bytes).join();
}

/** Throws unless the file can be sent. */
export async function admit(file) {
  const found = await endsOf(file).catch(() => {
    throw new Error(`${file.name} cannot be read. Choose a file, not a folder.`);
  });
  if (!file.size) throw new Error(`${file.name} is empty. If it is still being copied, wait and choose it again.`);
  ends.set(file, found);
}

/** Chromium refuses to read a file that has been saved again, and Firefox reads the new bytes. */
export async function requireUnchanged(files) {
  for (const file of files) {
    const found = await endsOf(file).catch(() => null);
    if (found && found === (ends.get(file) ?? found)) continue;
    const error = new Error(`${file.name} has changed on disk, or has been moved. Choose it again.`);
    throw Object.assign(error, { code: 400, file });
  }
}

export const areAlike = (one, other) => one === other || (ends.has(one)
  && ends.get(one) === ends.get(other) && one.size === other.size && one.lastModified === other.lastModified);
