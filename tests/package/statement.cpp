// A place for a STATEMENT that must not compile. Without one it holds the remedies, which must.

#include <tessera/ops/ops.h>

using namespace tessera;

void write(DTensor& x, const DTensor& y, const DTensor& w) {
#ifdef STATEMENT
  STATEMENT;
#else
  write_slice_(x, y, 0, 0);
  x.index_put_({0}, y);
  w.set_grad(y);
  x = select(x, 0, 0);
#endif
}
