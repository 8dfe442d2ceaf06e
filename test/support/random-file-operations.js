// Seeded random file operations, as shell commands. Many fail, identically in a staged and a live workspace.

/** Returns a seeded generator. `generateInteger(bound)` returns an integer in [0, bound). */
export function createRandom(seed) {
  let state = Math.imul(seed + 1, 2654435761);
  const generateInteger = (bound) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * bound);
  };
  return { generateInteger, pickItem: (items) => items[generateInteger(items.length)] };
}

// The list is short, so that operations collide on the same paths. The last name is not UTF-8.
const FILE_NAMES = ['a', 'a', 'a', 'b', 'b', 'c', "'d e'", "$'\\xff\\n'"];

/** A bash script that creates the initial files of a workspace. */
export const INITIAL_FILES_SCRIPT = `
  mkdir -p a/a/a a/b b/a 'd e'
  for file in a/a/b a/a/a/a a/a/a/c a/b/a a/c b/b b/a/a c; do printf '%s\\nsecond line\\n' $file >$file; done
  chmod 755 a/c; ln -s b b/c`;

/**
 * Returns a bash script of `operationCount` operations. It exits with 0, prints nothing, and stays inside the working
 * directory.
 */
export function generateOperations({ generateInteger, pickItem }, operationCount) {
  const createPath = () => Array.from({ length: 1 + generateInteger(3) }, () => pickItem(FILE_NAMES)).join('/');
  const withPath = (command) => `p=${createPath()}; ${command}`;
  const operations = [
    () => `echo ${generateInteger(3)} >${createPath()}`,
    () => `printf 'text ${generateInteger(1000)}' >${createPath()}`,
    () => `echo ${generateInteger(1000)} >>${createPath()}`,
    () => `: >>${createPath()}`,
    () => `: >${createPath()}`,
    () => `mkdir -p ${createPath()}`,
    () => withPath(`mkdir -p "$p" && echo ${generateInteger(1000)} >"$p"/${pickItem(FILE_NAMES)}`),
    () => `rm -f ${createPath()}`,
    () => `rm -rf ${createPath()}`,
    () => withPath(`rm -rf "$p" && mkdir "$p"`),
    () => withPath(`rm -rf "$p" && echo ${generateInteger(1000)} >"$p"`),
    () => `mv -fT ${createPath()} ${createPath()}`,
    () => withPath(`rm -rf "$p"; mv -fT ${createPath()} "$p"`),
    () => `ln -sfT ${pickItem([...FILE_NAMES, '/nonexistent/target'])} ${createPath()}`,
    () => withPath(`[ -f "$p" ] && chmod ${pickItem(['644', '755', '600', '444'])} "$p"`),
    () => withPath(`[ -d "$p" ] && chmod ${pickItem(['755', '700', '775'])} "$p"`),
  ];
  return `{\n${Array.from({ length: operationCount }, () => pickItem(operations)()).join('\n')}\n} 2>/dev/null; true`;
}
