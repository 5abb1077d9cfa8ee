// Small aids for work that takes time.

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Returns a function that runs each piece of work after the one before it has ended, and returns its result.
export function oneAtATime() {
  let last = Promise.resolve();
  return (work) => {
    const result = last.then(work);
    last = result.catch(() => {});
    return result;
  };
}
