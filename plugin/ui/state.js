// All that the page knows. Only `update` and `updateRun` change it, and the page is drawn from it.

export const state = {
  // The server
  /** Null until the first ping, and then {error}, where no error means that it is ready. */
  health: null,
  /** Null until they have been listed. */
  models: null,
  token: "",
  isLocked: false,
  news: "",

  // The user's choices
  model: "",
  /** The name of a second model to run beside it, if any. */
  rival: "",
  /** The chosen file, as {file, kind, track, poster}. */
  source: null,
  /** By name, the text of each option that has been set, or null if it is not a number. */
  options: {},
  /** By a field's key, a parameter's text or {file, isPainted}. They outlast a change of model. */
  inputs: {},
  /** Why the file that was chosen last was not taken. */
  notice: "",

  // The work
  /**
   * One for each chosen model, as {request, phase, job, progress, error, result}. A phase is
   * "running", "done", "failed", "cancelled" or, if a reload lost its result, "restored".
   */
  runs: [],
  /** Jobs that are no longer wanted. Each stays here until the server has said that it is gone. */
  leftovers: [],

  // The view
  split: 50,
  isActualSize: false,
  language: "curl",
  /** The index of the run whose details and code are shown. */
  detailed: 0,
};

const listeners = [];

export const onUpdate = (listener) => listeners.push(listener);

export function update(changes) {
  Object.assign(state, changes);
  for (const listener of listeners) listener(state);
}

export function updateRun(run, changes) {
  Object.assign(run, changes);
  update({});
}

/** Gives a function that calls `action` only when an argument differs from the last call's. */
export function whenChanged(action) {
  let last = null;
  return (...given) => {
    const isSame = last?.length === given.length && given.every((each, at) => each === last[at]);
    last = given;
    if (!isSame) action(...given);
  };
}
